// For each number that it reads, it forks so many children one after another. Each does 20,000 small allocations
// with a little work between them, and exits.
#include "workload.h"

int main(void) {
    say("ready");
    for (int children; scanf("%d", &children) == 1; say("result 0"))
        for (; children > 0; children--, wait(NULL)) {
            if (fork() != 0) continue;
            for (int call = 0; call < 20000; call++) {
                free(keep(malloc(64)));
                for (int step = 0; step < 100; step++) keep(&step);
            }
            _exit(0);
        }
}
