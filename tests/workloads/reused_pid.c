// `reused_pid parent` makes a child that ends at once, and prints its pid. `reused_pid PID` then starts a stranger
// with that pid, which fails if a breakpoint turns up in its malloc.
#include <linux/sched.h>
#include <signal.h>

#include "workload.h"

static int stranger(void) {
    unsigned char code[64];
    memcpy(code, (void *)malloc, sizeof code);
    say("started");
    for (double end = seconds() + 2; seconds() < end; keep(malloc(100)))
        CHECK(memcmp(code, (void *)malloc, sizeof code) == 0 && usleep(100) == 0);
    return 0;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    pid_t pid = atoi(arguments[1]);
    if (pid == 0) {
        ready();
        if ((pid = fork()) == 0) _exit(0);
        wait(NULL);
        say("%d", pid);
        done();
    }
    struct clone_args options = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
    long child = syscall(SYS_clone3, &options, sizeof options);
    if (child == 0) _exit(stranger());
    int status;
    CHECK(child == pid && wait(&status) == pid);
    return status != 0;
}
