// Two threads leak at different rates and sizes, while the main one fills a table and makes temporaries. It runs
// for 4 s, or for as many as its argument says. With FIXED, the large leak is mended and the lines have moved.
#include <sys/prctl.h>

#include "workload.h"

#ifdef FIXED
#line 100
#endif

SITE void take_order(void) {
    void *order = filled(malloc(64 * KIB), 64 * KIB);  // LINE order
#ifdef FIXED
    free(order);
#else
    keep(order);
#endif
    keep(NULL);
}

SITE void write_log(void) {
    filled(malloc(2000), 2000);  // LINE log
}

SITE void fill_table(void) { filled(map_anonymous(8 * MIB, MAP_NORESERVE), 8 * MIB); }

SITE void scratch(void) {
    char *start = map_anonymous(100 * PAGE, 0);
    munmap(filled(start, 100 * PAGE), 100 * PAGE);
}

static void *work(void *name) {
    prctl(PR_SET_NAME, name);
    for (;; usleep(10 * 1000)) (strcmp(name, "orders") == 0 ? take_order : write_log)();
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, "orders") == 0 && pthread_create(&thread, NULL, work, "logger") == 0);
    fill_table();
    for (int turn = 0; turn < 10 * (count > 1 ? atoi(arguments[1]) : 4); turn++) scratch(), usleep(100 * 1000);
    _exit(0);
}
