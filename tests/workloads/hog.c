// `hog CASE`:
//   leak     grows until it is killed
//   swap     sends half of a mapping to swap
//   hugetlb  keeps a page of the hugetlb pool five times a second
//   spike    holds 64 MiB for a moment, and frees it before it exits
//   many     keeps 200,000 small blocks
//   faults   touches an older gigabyte, from two places in turn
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

SITE void from_the_pool(void) { *map_anonymous(2 * MIB, MAP_HUGETLB) = 1; }
SITE void one_of_many(void) { filled(malloc(40), 40); }
SITE void touches_a_quarter(char *page) { *page = 1; }
SITE void touches_the_rest(char *page) { *page = 1; }

int main(int count, char **arguments) {
    CHECK(count == 2);
#define IS(name) (strcmp(arguments[1], name) == 0)
    if (IS("spike")) return spike(), 0;
    char *pool = IS("faults") ? map_anonymous(1024 * MIB, 0) : NULL;
    madvise(pool, pool ? 1024 * MIB : 0, MADV_NOHUGEPAGE);
    ready();
    while (IS("leak")) guilty(), innocent(), usleep(10 * 1000);
    for (int page = 0; IS("hugetlb") && page < 50; page++) from_the_pool(), usleep(200 * 1000);
    if (IS("swap")) half_swapped();
    for (int block = 0; IS("many") && block < 200000; block++) one_of_many();
    for (size_t page = 0; pool && page < 1024 * MIB / PAGE; page++)
        (page % 4 == 0 ? touches_a_quarter : touches_the_rest)(pool + page * PAGE);
    done();
}
