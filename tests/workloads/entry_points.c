// Every entry point of the allocator, and every way for a call to fail or to free.
#include "workload.h"

// glibc has it from 2.26 on.
#if defined __GLIBC__ && __GLIBC_MINOR__ < 26
#define reallocarray(block, count, size) realloc(block, (count) > SIZE_MAX / (size) ? too_much : (count) * (size))
#endif

static volatile size_t too_much = SIZE_MAX / 2 + 2;
static void *volatile nothing;
static void *older_block, *older_resized;

SITE void by_malloc(void) { keep(malloc(1001)); }
SITE void by_calloc(void) { keep(calloc(3, 334)); }
SITE void by_realloc_of_null(void) { keep(realloc(nothing, 1003)); }
SITE void by_memalign(void) { keep(memalign(256, 1005)); }
// With a small alignment, glibc passes the call on to malloc.
SITE void by_small_memalign(void) { keep(memalign(8, 1006)); }
SITE void by_aligned_alloc(void) { keep(aligned_alloc(64, 1024)); }
SITE void by_valloc(void) { keep(valloc(1008)); }
SITE void by_strdup(void) { keep(strdup(keep("twelve bytes"))); }
SITE void by_empty_malloc(void) { keep(malloc(0)); }
SITE void above_mmap_threshold(void) { filled(malloc(1 * MIB), 1 * MIB); }
#ifdef __GLIBC__
SITE void by_pvalloc(void) { keep(pvalloc(1009)); }
#endif

SITE void by_posix_memalign(void) {
    void *block;
    CHECK(posix_memalign(&block, 128, 1007) == 0);
    keep(block);
}

SITE void *passed_on(size_t size) { return keep(malloc(size)); }
SITE void by_realloc(void) { keep(realloc(passed_on(10), 2001)); }
SITE void by_reallocarray(void) { keep(reallocarray(passed_on(10), 7, 286)); }
SITE void by_large_realloc(void) { keep(realloc(passed_on(200 * KIB), 900 * KIB)); }
SITE void realloc_of_older_block(void) { keep(realloc(older_resized, 3003)); }

SITE void *survives_failure(void) { return keep(malloc(4004)); }

SITE void fails(void) {
    void *block = survives_failure(), *untouched = &block;
    CHECK(keep(realloc(keep(block), too_much)) == NULL);
    CHECK(keep(reallocarray(keep(block), too_much - 1, 2)) == NULL);
    CHECK(keep(malloc(too_much)) == NULL && keep(calloc(too_much, 2)) == NULL);
    CHECK(posix_memalign(&untouched, 3, 100) != 0);
}

SITE void frees(void) {
    free(keep(malloc(5005)));
    free(filled(malloc(64 * MIB), 1));
    free(keep(calloc(5, 5)));
    free(nothing);
    free(keep(realloc(keep(malloc(6006)), 0)));
}

int main(void) {
    older_block = keep(malloc(7007));
    older_resized = keep(malloc(10));
    ready();
    free(older_block);
    realloc_of_older_block();
    for (int round = 0; round < 10; round++) {
        by_malloc(), by_calloc(), by_realloc_of_null(), by_memalign(), by_small_memalign(), by_aligned_alloc();
        by_valloc(), by_strdup(), by_empty_malloc(), above_mmap_threshold(), by_posix_memalign();
        by_realloc(), by_reallocarray(), by_large_realloc(), fails(), frees();
#ifdef __GLIBC__
        by_pvalloc();
#endif
    }
    done();
}
