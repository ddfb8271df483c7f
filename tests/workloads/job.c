// `job KIND [COUNT]` is a parent that does nothing but start processes.
//
//   leaking, flat   Before the attach, two children and a grandchild, which share its 64 MiB. The grandchild leaks,
//                   or only turns over.
//   piling, turning After it, ten flat workers a second. They stay, or each ends after half a second.
//   many            After it, COUNT workers at once, which stay.
//   stream          After it, COUNT children one after another, each of which allocates for a few milliseconds.
//   daemon          The same, and then a grandchild that leaks, and whose parent ends at once.
//   copying         Before it, COUNT workers that share its 64 MiB, and slowly write to all of that.
//   finishing       Like piling, but it ends its workers and exits, and waits for no line.
#include <signal.h>
#include <sys/prctl.h>

#include "workload.h"

static pid_t root;

SITE void leak(void) { filled(malloc(40 * KIB), 40 * KIB); }

static void hold(size_t bytes) { filled(malloc(bytes), bytes); }

static void serve(int leaks) {
    while (kill(root, 0) == 0) leaks ? leak() : free(filled(malloc(40 * KIB), 40 * KIB)), usleep(10000);
    _exit(0);
}

SITE void copy_slowly(char *shared) {
    for (size_t offset = 0;; offset = (offset + PAGE) % (64 * MIB)) ((volatile char *)shared)[offset]++, usleep(6000);
}

static int is_child(void) { return fork() == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0; }

int main(int count, char **arguments) {
#define IS(name) (strcmp(arguments[1], #name) == 0)
    const int number = count > 2 ? atoi(arguments[2]) : 0;
    root = getpid();
    if (IS(leaking) || IS(flat)) {
        int started[2];
        hold(64 * MIB);
        CHECK(pipe(started) == 0);
        if (is_child()) serve(0);
        if (is_child()) {
            if (is_child() && write(started[1], "", 1) == 1) serve(IS(leaking));
            serve(0);
        }
        CHECK(read(started[0], started, 1) == 1);
    }
    char *shared = IS(copying) ? filled(malloc(64 * MIB), 64 * MIB) : NULL;
    for (int worker = 0; worker < number && shared; worker++)
        if (is_child()) copy_slowly(shared);
    if (!IS(finishing)) ready();
    if (IS(turning)) signal(SIGCHLD, SIG_IGN);
    for (int turn = 0; turn < 60 && (IS(piling) || IS(turning) || IS(finishing)); turn++, usleep(100000))
        if (is_child()) hold(MIB), IS(turning) ? usleep(500000) : pause(), _exit(0);
    if (IS(finishing)) return 0;
    for (int worker = 0; worker < number && IS(many); worker++)
        if (is_child()) hold(64 * KIB), pause();
    for (int child = 0; child < number && (IS(stream) || IS(daemon)); child++, wait(NULL)) {
        if (!is_child()) continue;
        for (int call = 0; call < 20000; call++) free(keep(malloc(64)));
        _exit(0);
    }
    if (IS(daemon) && fork() == 0) fork() == 0 ? (close(1), serve(1)) : _exit(0);
    done();
}
