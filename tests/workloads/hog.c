// `hog leak` grows until it is killed. `hog swap` sends half of a mapping to swap. `hog spike` holds 64 MiB for a
// moment, and frees it before it exits.
#include "workload.h"

SITE void guilty(void) {
    filled(malloc(100 * KIB), 100 * KIB);  // LINE guilty
}

SITE void innocent(void) { free(filled(malloc(300 * KIB), 300 * KIB)); }

SITE void half_swapped(void) {
    char *start = map_anonymous(16 * MIB, 0);
    madvise(start, 16 * MIB, MADV_NOHUGEPAGE);
    CHECK(madvise(filled(start, 16 * MIB), 8 * MIB, MADV_PAGEOUT) == 0);
}

SITE void spike(void) {
    void *block = filled(malloc(64 * MIB), 64 * MIB);
    pause_for_tracer();
    free(block);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    if (strcmp(arguments[1], "spike") == 0) return spike(), 0;
    ready();
    while (strcmp(arguments[1], "leak") == 0) guilty(), innocent(), usleep(10 * 1000);
    half_swapped();
    done();
}
