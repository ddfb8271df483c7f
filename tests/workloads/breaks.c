// Spends nearly all its time inside brk.
#include "workload.h"

int main(void) {
    mlockall(MCL_FUTURE);
    say("ready");
    for (;;) CHECK(sbrk(4 * MIB) != (void *)-1 && sbrk(-4 * MIB) != (void *)-1);
}
