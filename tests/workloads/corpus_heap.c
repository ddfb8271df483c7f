// Kinds of growth inside the allocator's heap.
#include "corpus.h"

enum { SLOTS = 1 << 20 };
// Touched beforehand, so that filling them is no growth.
static void **slots;

static void prepare_slots(void) { slots = filled(map_anonymous(SLOTS * sizeof *slots, 0), SLOTS * sizeof *slots); }

SITE void *leaked(size_t size) { return filled(malloc(size), size); }
SITE void *cached(size_t size) { return filled(malloc(size), size); }
SITE void *temporary(size_t size) { return filled(malloc(size), size); }
SITE void *pinning(void) { return filled(malloc(48), 48); }

static void leak(size_t size) {
    void *block = leaked(size);
    if (is_control) free(block);
    expected += size;
}

static void steady(size_t tick) {
    leak(20000 + tick % 7);
    free(temporary(50000));
}

static void bursty(size_t tick) {
    if (tick % (ticks / 6) == 20)
        for (int block = 0; block < 100; block++) leak(40000);
}

static void after_a_load(size_t tick) {
    if (tick == 10) cached(200 * MIB);
    leak(8000);
}

static void growing_buffer(size_t tick) {
    static char *buffer;
    expected = is_control ? 32 * KIB : (tick + 1) * 32 * KIB;
    buffer = realloc(buffer, expected);
    filled(buffer + expected - 32 * KIB, 32 * KIB);
}

static void filling_cache(size_t tick) {
    size_t capacity = is_control ? 1 : ticks / 3;
    if (tick >= capacity) free(slots[tick % capacity]);
    slots[tick % capacity] = cached(100000);
    expected = capacity * 100000;
}

static void fill_cache(void) {
    prepare_slots();
    for (size_t slot = 0; slot < 2 * ticks; slot++) slots[slot] = temporary(30000);
}

// Only half of it is replaced during the trace, so no traced block is ever freed.
static void full_cache(size_t tick) {
    if (is_control) return;
    free(slots[tick]);
    slots[tick] = cached(30000);
    expected += 30000;
}

// The leak takes the chunks that the others free, and they extend the heap.
static void among_lookalikes(size_t tick) {
    for (size_t round = tick * 20; round < (tick + 1) * 20; round++) {
        void *passing = temporary(1000);
        if (round >= 500) free(slots[round % 500]);
        slots[round % 500] = cached(1000);
        free(passing);
        if (round % 2 == 0) leak(1000);
    }
}

static void *serve(void *unused) {
    leak(1000);
    free(temporary(1000));
    return unused;
}

// As a thread ends, glibc frees the chunks in its cache for a second time.
static void thread_per_request(size_t tick) {
    for (size_t request = 0; request < 3 + tick % 3; request++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, serve, NULL) == 0 && pthread_join(thread, NULL) == 0);
    }
}

static void sawtooth(size_t tick) {
    size_t period = is_control ? 1 : ticks / 5 + 3, held = tick % period;
    if (held == 0 && tick > 0)
        for (size_t slot = 0; slot < period; slot++) free(slots[slot]);
    slots[held] = cached(100000);
    expected = (held + 1) * 100000;
}

// Rows are loaded for half of the run, with a small entry after each, and then the rows are freed.
static void fragmentation(size_t tick) {
    size_t rows = ticks / 2 * 8;
    for (size_t row = tick * 8; row < (tick + 1) * 8 && row < rows; row++) {
        slots[row] = temporary(16 * KIB);
        if (!is_control) pinning(), expected += 48;
    }
    if (tick == ticks / 2)
        while (rows > 0) free(slots[--rows]);
}

static void *fill_arena(void *finished) {
    void *rows[400];
    for (size_t row = 0; row < 400; row++) rows[row] = temporary(16 * KIB);
    if (!is_control) pinning(), expected += 48;
    for (size_t row = 400; row > 0; row--) free(rows[row - 1]);
    pthread_barrier_wait(finished);
    pause();
    return NULL;
}

// Each thread takes its turn at a large job, and its arena keeps the memory.
static void arenas(size_t tick) {
    static pthread_barrier_t finished;
    if (tick == 0) pthread_barrier_init(&finished, NULL, 2);
    if (tick % (ticks / 10) != 10 || tick > ticks * 8 / 10) return;
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, fill_arena, &finished) == 0);
    pthread_barrier_wait(&finished);
}

int main(int count, char **arguments) {
    static const struct scenario scenarios[] = {
        {"steady", NULL, steady, "leaked"},
        {"bursty", NULL, bursty, "leaked"},
        {"after_a_load", NULL, after_a_load, "leaked"},
        {"growing_buffer", NULL, growing_buffer, "growing_buffer"},
        {"filling_cache", prepare_slots, filling_cache, "cached"},
        {"full_cache", fill_cache, full_cache, "cached"},
        {"among_lookalikes", prepare_slots, among_lookalikes, "leaked"},
        {"thread_per_request", NULL, thread_per_request, "leaked"},
        {"sawtooth", prepare_slots, sawtooth, "cached"},
        {"fragmentation", prepare_slots, fragmentation, "pinning"},
        {"arenas", NULL, arenas, "pinning"},
    };
    CHECK(count > 1);
    return run(scenarios, sizeof scenarios / sizeof *scenarios, arguments);
}
