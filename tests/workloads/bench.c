// The benchmarks' target. It takes one order a line, and answers each with "result NUMBER".
//   pairs COUNT DEPTH THREADS   nanoseconds for a malloc and a free, on each thread
//   hold COUNT                  nanoseconds for a malloc of a block that is kept
#include "workload.h"

static long count, depth;

SITE void descend(long left) {
    if (left > 1) return descend(left - 1), (void)keep(NULL);
    for (long index = 1; index <= count; index++) {
        void *block = keep(malloc(64));
        if (index % 10000 != 0) free(block);
    }
}

static void *pairs(void *unused) { return descend(depth), keep(unused); }

static void on_threads(long threads, void *(*work)(void *)) {
    pthread_t running[threads];
    for (long index = 0; index < threads; index++) CHECK(pthread_create(&running[index], NULL, work, NULL) == 0);
    for (long index = 0; index < threads; index++) pthread_join(running[index], NULL);
}

int main(void) {
    char order[100];
    setvbuf(stdin, NULL, _IONBF, 0);
    say("ready");
    while (fgets(order, sizeof order, stdin)) {
        long threads;
        double start = seconds();
        if (sscanf(order, "pairs %ld %ld %ld", &count, &depth, &threads) == 3) on_threads(threads, pairs);
        else if (sscanf(order, "hold %ld", &count) == 1)
            for (long index = 0; index < count; index++) keep(malloc(24));
        else return 2;
        say("result %f", (seconds() - start) * 1e9 / count);
    }
}
