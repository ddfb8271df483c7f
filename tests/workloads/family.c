// Children of every kind. Each waits a moment, as heap probes take one to reach a new process. The argument is a
// program that waits for its input.
#include <spawn.h>

#include "workload.h"

SITE void in_parent(void) { keep(malloc(201)); }
SITE void in_child(void) { keep(malloc(202)); }
SITE void before_exec(void) { keep(malloc(203)); }

static void *exec_from_thread(void *arguments) {
    before_exec();
    execv(*(char **)arguments, arguments);
    _exit(99);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    ready();
    in_parent();
    if (fork() == 0) {
        pause_for_tracer();
        in_child();
        _exit(7);
    }

    int input[2];
    CHECK(pipe2(input, O_CLOEXEC) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input[0], 0);
    posix_spawn_file_actions_addopen(&actions, 1, "/dev/null", O_WRONLY, 0);
    pid_t spawned;
    CHECK(posix_spawn(&spawned, arguments[1], &actions, NULL, arguments + 1, environ) == 0);

    for (int from_thread = 0; from_thread < 2; from_thread++) {
        if (fork() != 0) continue;
        dup2(input[0], 0);
        dup2(open("/dev/null", O_WRONLY), 1);
        pause_for_tracer();
        pthread_t thread;
        if (!from_thread) exec_from_thread(arguments + 1);
        pthread_create(&thread, NULL, exec_from_thread, arguments + 1);
        pause();
    }
    pause_for_tracer(), pause_for_tracer();
    close(input[1]);
    while (wait(NULL) > 0) {}
    done();
}
