// Stacks that are hard to follow. Each case runs once, when the collector unwinds it, and again after a pause,
// when the probe does. The argument is a library to load.
#include <dlfcn.h>
#include <signal.h>

#include "workload.h"

SITE int compare(const void *left, const void *right) {
    keep(malloc(101));
    return *(const int *)left - *(const int *)right;
}

SITE void sorts(void) {
    int pair[] = {2, 1};
    qsort(pair, 2, sizeof *pair, compare);
    keep(pair);
}

SITE void recurses(int depth) {
    char frame[300];
    keep(frame);
    if (depth == 1) keep(malloc(102));
    else recurses(depth - 1);
    keep(frame);
}

// Its frame is larger than the pages of it that are resident.
SITE void with_untouched_frame(void) {
    char frame[200 * KIB];
    keep(frame);
    keep(malloc(103));
}

SITE void with_realigned_frame(int length) {
    _Alignas(64) char aligned[64];
    char varying[length];
    keep(aligned), keep(varying), keep(malloc(104));
}

SITE void in_handler(int signal) { keep(malloc(100 + (signal == SIGUSR1) * 5)); }
SITE void interrupted(void) { CHECK(raise(SIGUSR1) == 0); }

static inline __attribute__((always_inline)) void inlined_inner(void) {
    keep(malloc(106));  // LINE inner
}

static inline __attribute__((always_inline)) void inlined_outer(void) {
    inlined_inner();  // LINE outer
}

SITE void inlines(void) {
    inlined_outer();  // LINE caller
}

SITE void calls_library(void *library) {
    void *(*allocate)(size_t) = (void *(*)(size_t))dlsym(library, "library_allocate");
    keep(allocate(107));
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    signal(SIGUSR1, in_handler);
    ready();
    void *library = dlopen(arguments[1], RTLD_NOW);
    CHECK(library != NULL);
    for (volatile int round = 0; round < 2; round++) {
        with_untouched_frame(), sorts(), recurses(400), with_realigned_frame(count * 50), interrupted(), inlines();
        calls_library(library);
        usleep(300 * 1000);
    }
    done();
}
