// Millions of allocator calls a second, on blocks of one size: temporaries, a bounded cache, and one block in a
// thousand that is leaked. `needle SECONDS [control|rare|calms]`:
//   control   leaks nothing
//   rare      leaks a large block twice a second, and no small ones
//   calms     leaks nothing, and after the loop sleeps, and then keeps 100 blocks
#include "workload.h"

enum { SIZE = 64, CACHE_ENTRIES = 30000 };

static void *cache[CACHE_ENTRIES];

SITE void *temporary(void) { return filled(malloc(SIZE), SIZE); }
SITE void *cached(void) { return filled(malloc(SIZE), SIZE); }
SITE void leaked(size_t size) { filled(malloc(size), size); }

int main(int count, char **arguments) {
    CHECK(count > 1);
    const char *variant = count > 2 ? arguments[2] : "";
    for (size_t slot = 0; slot < CACHE_ENTRIES; slot++) cache[slot] = cached();
    ready();
    size_t bytes = 0;
    uint64_t random = getpid();
    double start = seconds();
    while (seconds() < start + atof(arguments[1])) {
        for (int round = 0; round < 500; round++) {
            void *passing = temporary();
            // A little work, which brings the loop to about ten million calls a second.
            for (int step = 0; step < 300; step++) random = (uint64_t)keep((void *)(random * 6364136223846793005 + 1));
            void **entry = &cache[(random >> 33) % CACHE_ENTRIES];
            free(*entry);
            *entry = cached();
            free(passing);
        }
        if (*variant == 0) leaked(SIZE), bytes += SIZE;
        if (strcmp(variant, "rare") == 0 && bytes < (seconds() - start) * 2 * MIB) leaked(MIB), bytes += MIB;
    }
    if (strcmp(variant, "calms") == 0) {
        sleep(4);
        for (int block = 0; block < 100; block++) leaked(1000), bytes += 1000;
    }
    say("expect leaked %zu", bytes);
    done();
}
