// The benchmarks' target. It takes one order a line, and answers each with "result NUMBER".
//   pairs COUNT DEPTH THREADS   nanoseconds for a malloc and a free, on each thread
//   hold COUNT                  nanoseconds for a malloc of a block that is kept
//   run KIND SECONDS THREADS    the time that a piece of work takes, in units of a fixed computation
//   time KIND                   nanoseconds for one system call or one fault
#include "workload.h"

enum { BATCH = 9, CALLS = 256 };

static long count, depth;
static double duration;
static void (*piece)(void);
static _Atomic long total_millionths;

SITE void descend(long left) {
    if (left > 1) return descend(left - 1), (void)keep(NULL);
    for (long index = 1; index <= count; index++) {
        void *block = keep(malloc(64));
        if (index % 10000 != 0) free(block);
    }
}

static void *pairs(void *unused) { return descend(depth), keep(unused); }

static void compute(long steps) {
    uint64_t value = 1;
    while (steps-- > 0) value = (uint64_t)keep((void *)(value * 6364136223846793005 + 1));
}

// About ten million allocator calls a second.
static void allocations(void) {
    for (int pair = 0; pair < 2000; pair++) free(keep(malloc(64))), compute(170);
}

static void syscalls(void) {
    for (int call = 0; call < CALLS; call++) syscall(SYS_getppid);
}

static void faults(void) {
    static __thread char *pages;
    if (!pages) madvise(pages = map_anonymous(CALLS * PAGE, 0), CALLS * PAGE, MADV_NOHUGEPAGE);
    for (size_t page = 0; page < CALLS; page++) ((volatile char *)pages)[page * PAGE] = 1;
    madvise(pages, CALLS * PAGE, MADV_DONTNEED);
}

// Mostly computation, with some 30,000 system calls, 10,000 faults and 400,000 allocator calls a second.
static void ordinary(void) {
    char *pages = map_anonymous(4 * PAGE, 0);
    munmap(filled(pages, 4 * PAGE), 4 * PAGE);
    for (int round = 0; round < 80; round++) {
        if (round % 8 == 0) syscall(SYS_getppid);
        free(keep(malloc(64))), compute(4500);
    }
}

static int by_value(const void *left, const void *right) { return (*(float *)left > *(float *)right) - (*(float *)left < *(float *)right); }

static double median(float *values, size_t length) {
    qsort(values, length, sizeof *values, by_value);
    return values[length / 2];
}

// The machine's speed drifts, so each piece of work is followed by a short reference. A batch of pieces counts in
// full, with every wait in it, and is measured in its median reference.
static void *run(void *unused) {
    float references[BATCH];
    double end = seconds() + duration, total = 0;
    long batches = 0;
    for (double start; (start = seconds()) < end; batches++) {
        for (int index = 0; index < BATCH; index++) {
            piece();
            double before = seconds();
            compute(20000);
            references[index] = seconds() - before;
        }
        total += (seconds() - start) / BATCH / median(references, BATCH) - 1;
    }
    total_millionths += (long)(total / batches * 1e6);
    return unused;
}

static double time_one_call(void) {
    float times[1001];
    for (size_t index = 0; index < sizeof times / sizeof *times; index++) {
        double start = seconds();
        piece();
        times[index] = seconds() - start;
    }
    return median(times, sizeof times / sizeof *times) * 1e9 / CALLS;
}

static void on_threads(long threads, void *(*work)(void *)) {
    pthread_t running[threads];
    for (long index = 0; index < threads; index++) CHECK(pthread_create(&running[index], NULL, work, NULL) == 0);
    for (long index = 0; index < threads; index++) pthread_join(running[index], NULL);
}

static void choose(const char *kind) {
    piece = !strcmp(kind, "allocations") ? allocations : !strcmp(kind, "syscalls") ? syscalls : !strcmp(kind, "faults") ? faults : ordinary;
}

int main(void) {
    char order[100], kind[20];
    setvbuf(stdin, NULL, _IONBF, 0);
    say("ready");
    while (fgets(order, sizeof order, stdin)) {
        long threads;
        double start = seconds();
        if (sscanf(order, "pairs %ld %ld %ld", &count, &depth, &threads) == 3) {
            on_threads(threads, pairs);
            say("result %f", (seconds() - start) * 1e9 / count);
        } else if (sscanf(order, "hold %ld", &count) == 1) {
            for (long index = 0; index < count; index++) keep(malloc(24));
            say("result %f", (seconds() - start) * 1e9 / count);
        } else if (sscanf(order, "run %19s %lf %ld", kind, &duration, &threads) == 3) {
            choose(kind), total_millionths = 0;
            on_threads(threads, run);
            say("result %f", total_millionths / 1e6 / threads);
        } else if (sscanf(order, "time %19s", kind) == 1) {
            choose(kind);
            say("result %f", time_one_call());
        } else {
            return 2;
        }
    }
}
