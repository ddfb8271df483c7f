// Keeps 100 blocks of 1,000 bytes. With an argument it does not wait, and ends with that status, or by that
// signal if it is negative.
#include <signal.h>

#include "workload.h"

SITE void kept(void) { filled(malloc(1000), 1000); }
SITE void temporary(void) { free(keep(malloc(500))); }
SITE __attribute__((constructor)) void before_main(void) { keep(malloc(77)); }

int main(int count, char **arguments) {
    if (count == 1) ready();
    for (int round = 0; round < 100; round++) kept(), temporary();
    if (count == 1) done();
    int status = atoi(arguments[1]);
    if (status < 0) raise(-status);
    return status;
}
