// The main thread ends before the trace, and another does the work. With an argument, it grows until it is killed.
#include "workload.h"

static pthread_t leader;
static int grows;

SITE void kept(void) { keep(malloc(301)); }

static void *work(void *unused) {
    pthread_join(leader, &unused);
    usleep(100 * 1000);
    ready();
    kept();
    while (grows) filled(malloc(MIB), MIB), usleep(20 * 1000);
    done();
}

int main(int count, char **arguments) {
    pthread_t thread;
    grows = count > 1 && arguments[1];
    leader = pthread_self();
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    pthread_exit(NULL);
}
