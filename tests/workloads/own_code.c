// It and three forked children allocate until their copies of the allocator's code have no breakpoint. A fourth child
// waits for a line, and its code must be as it was by then.
#include "workload.h"

static char original[2][256];

static int is_original(void) {
    return memcmp(original[0], keep(malloc), 256) == 0 && memcmp(original[1], keep(free), 256) == 0;
}

static void work_until_original(void) {
    alarm(120);
    while (!is_original()) free(keep(malloc(100)));
    alarm(0);
}

int main(void) {
    memcpy(original[0], keep(malloc), 256), memcpy(original[1], keep(free), 256);
    ready();
    CHECK(!is_original());
    for (int child = 0; child < 3; child++) {
        if (fork() != 0) continue;
        work_until_original();
        _exit(0);
    }
    if (fork() == 0) {
        await_line();
        _exit(!is_original());
    }
    work_until_original();
    for (int status, ended = 0; wait(&status) > 0;) {
        CHECK(status == 0);
        if (++ended == 3) say("reaped");
    }
    CHECK(is_original());
}
