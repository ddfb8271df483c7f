// Keeps the allocator so busy that its probes are nearly always off, and meanwhile keeps blocks from each entry point:
// large ones, which have mappings of their own, and smaller ones, which extend the heap.
#include "workload.h"

#include <sys/prctl.h>

enum { ROUNDS = 40, SMALL = 100000 };
#define LARGE (2 * MIB + PAGE)

static inline void *aligned(size_t size) {
    void *block;
    return posix_memalign(&block, 64, size) == 0 ? block : NULL;
}

#define WAYS(X) \
    X(malloc, malloc(size)) X(calloc, calloc(1, size)) X(memalign, memalign(64, size)) X(valloc, valloc(size)) \
    X(aligned_alloc, aligned_alloc(32, size)) X(posix_memalign, aligned(size))

#define DEFINE(way, call)                                                 \
    SITE void large_##way(size_t size) { filled(call, PAGE); }            \
    SITE void small_##way(size_t size) { filled(call, size); }
WAYS(DEFINE)

SITE void churns(double duration) {
    for (double end = seconds() + duration; seconds() < end;)
        for (int call = 0; call < 1000; call++) free(keep(malloc(64)));
}

int main(void) {
    // Transparent huge pages would round up what is resident.
    CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
    churns(0.001);
    ready();
    // It takes a while to spend what the probes have at the start.
    churns(1);
    for (int round = 0; round < ROUNDS; round++) {
#define RUN(way, call) large_##way(LARGE), small_##way(SMALL), churns(0.008);
        WAYS(RUN)
    }
#define EXPECT(way, call) say("expect large_" #way " %lu\nexpect small_" #way " %d", ROUNDS * LARGE, ROUNDS * SMALL);
    WAYS(EXPECT)
    done();
}
