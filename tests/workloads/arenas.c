// Fills the main arena and two threads' arenas before the trace, each over several of its mappings and with other
// memory between them. During the trace it frees a known part of each, and grows each again.
#include "workload.h"

#include <sys/prctl.h>

enum { THREADS = 2, BLOCK = 30000, BLOCKS = 800, GROWTH_BLOCK = 40000, GROWTH_BLOCKS = 100 };
#define LARGE (3 * MIB)
#define OTHER MIB

static pthread_barrier_t step;

SITE void grows(void) { filled(malloc(GROWTH_BLOCK), GROWTH_BLOCK); }

// The main arena has one block in two freed, the first thread's one in four, and the second's one in eight.
static void *work(void *number) {
    void *blocks[BLOCKS];
    for (int block = 0; block < BLOCKS; block++) {
        blocks[block] = filled(malloc(BLOCK), BLOCK);
        if (block == BLOCKS / 4) filled(map_anonymous(OTHER, 0), OTHER);
        // An older block's mapping is not recognized where the kernel has merged it with other memory below it.
        if (block == BLOCKS / 2) pthread_barrier_wait(&step), filled(malloc(LARGE), LARGE);
    }
    pthread_barrier_wait(&step);
    if (!number) ready();
    pthread_barrier_wait(&step);
    for (int block = 0; block < GROWTH_BLOCKS; block++) grows();
    for (int block = 0; block < BLOCKS; block += 2 << (uintptr_t)number) free(blocks[block]);
    pthread_barrier_wait(&step);
    if (number) pause();
    return NULL;
}

int main(void) {
    // Transparent huge pages would round up what is resident.
    CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
    CHECK(pthread_barrier_init(&step, NULL, THREADS + 1) == 0);
    pthread_t thread;
    for (uintptr_t number = 1; number <= THREADS; number++) CHECK(pthread_create(&thread, NULL, work, (void *)number) == 0);
    work(NULL);
    say("expect older_heap %lu\nexpect older_other %lu", 3 * (BLOCKS * BLOCK + LARGE), 3 * OTHER);
    say("expect grows %d\nexpect freed_in_main %d", 3 * GROWTH_BLOCKS * GROWTH_BLOCK, BLOCKS / 2 * BLOCK);
    done();
}
