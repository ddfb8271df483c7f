// Serves requests until it is ended. `drip leak` keeps a block of each, and `drip steady` frees it.
#include "workload.h"

SITE void *drip(void) {
    return filled(malloc(20 * KIB), 20 * KIB);  // LINE drip
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    for (;; usleep(10 * 1000)) {
        void *block = drip();
        if (strcmp(arguments[1], "leak") != 0) free(block);
    }
}
