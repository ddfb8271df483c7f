// Every form of operator new and operator delete, and the entry points that only one allocator has.
#include <new>

#include "workload.h"

extern "C" {
#define OPTIONAL __attribute__((weak))
OPTIONAL void *mallocx(size_t, int), *rallocx(void *, size_t, int);
void dallocx(void *, int) OPTIONAL, sdallocx(void *, size_t, int) OPTIONAL;
OPTIONAL void *tc_malloc(size_t), *tc_new(size_t);
void tc_free_sized(void *, size_t) OPTIONAL, tc_delete(void *) OPTIONAL;
OPTIONAL void *mi_zalloc(size_t), *mi_new_n(size_t, size_t), *mi_realloc_aligned(void *, size_t, size_t);
void mi_free_size(void *, size_t) OPTIONAL, mi_free(void *) OPTIONAL;

static const std::align_val_t ALIGNED{128};

SITE void by_new() { keep(operator new(101)); }
SITE void by_array_new() {
    static int turn;
    keep(mi_new_n && turn++ % 2 == 0 ? mi_new_n(6, 17) : operator new[](102));
}
SITE void by_nothrow_new() { keep(operator new(103, std::nothrow)); }
SITE void by_aligned_new() { keep(operator new(256, ALIGNED)); }
SITE void by_large_new() { keep(operator new(3 * MIB)); }

SITE void deleted() {
    void *blocks[] = {operator new(201), operator new(302), operator new[](403), operator new(512, ALIGNED)};
    keep(blocks);
    operator delete(blocks[0]);
    operator delete(blocks[1], 302);
    operator delete[](blocks[2]);
    operator delete(blocks[3], 512, ALIGNED);
}

SITE void by_own_entry_point() {
    if (mallocx) {
        keep(rallocx(mallocx(10, 0), 5001, 0));
        dallocx(mallocx(601, 0), 0), sdallocx(mallocx(702, 0), 702, 0);
    } else if (tc_malloc) {
        keep(tc_new(5001));
        tc_free_sized(tc_malloc(601), 601), tc_delete(tc_new(702));
    } else {
        keep(mi_realloc_aligned(mi_zalloc(10), 5001, 64));
        mi_free_size(mi_zalloc(601), 601), mi_free(mi_zalloc(702));
    }
}

// A return probe would turn this into an abort. mimalloc, built as C, aborts by itself.
SITE void survives_bad_alloc(size_t size) {
    CHECK(keep(operator new(size, std::nothrow)) == nullptr);
    if (mi_free) return;
    try {
        keep(operator new(size));
        _exit(99);
    } catch (const std::bad_alloc &) {
    }
}
}

int main() {
    ready();
    for (int round = 0; round < 1000; round++) {
        by_new(), by_array_new(), by_nothrow_new(), by_aligned_new(), deleted(), by_own_entry_point();
        if (round % 100 == 0) survives_bad_alloc(SIZE_MAX / 4), by_large_new();
    }
    done();
}
