// The main thread ends before the trace, and another does the work.
#include "workload.h"

static pthread_t leader;

SITE void kept(void) { keep(malloc(301)); }

static void *work(void *unused) {
    pthread_join(leader, &unused);
    usleep(100 * 1000);
    ready();
    kept();
    done();
}

int main(void) {
    pthread_t thread;
    leader = pthread_self();
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    pthread_exit(NULL);
}
