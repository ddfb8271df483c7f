// Threads that allocate at once, free each other's blocks, and race for the same addresses.
#include "workload.h"

enum { THREADS = 16, ROUNDS = 500 };

static void *handed_over[THREADS][ROUNDS];
static pthread_barrier_t barrier;

SITE void kept(size_t size) { keep(malloc(size)); }
SITE void *freed_elsewhere(void) { return keep(malloc(72)); }
SITE void temporary(void) { free(keep(realloc(keep(malloc(2000)), 9000))); }
SITE void kept_mapping(void) { keep(map_anonymous(PAGE, 0)); }
SITE void temporary_mapping(void) { CHECK(munmap(map_anonymous(PAGE, 0), PAGE) == 0); }

static void *work(void *argument) {
    size_t index = (size_t)argument;
    char name[16];
    snprintf(name, sizeof name, "worker-%zu", index);
    pthread_setname_np(pthread_self(), name);
    pthread_barrier_wait(&barrier);
    for (int round = 0; round < ROUNDS; round++) {
        temporary();
        kept(2000 + index);
        handed_over[index][round] = freed_elsewhere();
        if (round % 10 == 0) temporary_mapping(), kept_mapping();
    }
    pthread_barrier_wait(&barrier);
    // Each thread frees all but the first of its neighbour's.
    for (int round = 1; round < ROUNDS; round++) free(handed_over[(index + 1) % THREADS][round]);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    mallopt(M_ARENA_MAX, 2);
    pthread_barrier_init(&barrier, NULL, THREADS);
    // Half of the threads are there before the trace.
    for (size_t index = 0; index < THREADS; index++) {
        if (index == THREADS / 2) ready();
        CHECK(pthread_create(&threads[index], NULL, work, (void *)index) == 0);
    }
    for (size_t index = 0; index < THREADS; index++) pthread_join(threads[index], NULL);
    done();
}
