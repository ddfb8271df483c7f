// Churns for ever in every way that leaves traces in a tracer: blocks, mappings, threads, forks and execs.
#include "workload.h"

enum { SLOTS = 20000 };

static void *blocks[SLOTS];

SITE void *in_thread(void *size) {
    free(filled(malloc((size_t)size), (size_t)size));
    return NULL;
}

int main(void) {
    for (size_t slot = 0; slot < SLOTS; slot++) blocks[slot] = filled(malloc(256), 256);
    ready();
    for (unsigned long turn = 0;; turn++, usleep(5000)) {
        for (int step = 0; step < 2000; step++) {
            void **block = &blocks[random() % SLOTS];
            free(*block);
            *block = filled(malloc(256), 256);
        }
        munmap(filled(map_anonymous(16 * PAGE, 0), 16 * PAGE), 16 * PAGE);
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, in_thread, (void *)(turn % 5000 + 1)) == 0 && pthread_join(thread, NULL) == 0);
        if (turn % 20 != 0) continue;
        if (fork() == 0) {
            in_thread((void *)100000), usleep(20000);
            if (turn % 40 == 0) execl("/bin/true", "true", NULL);
            _exit(0);
        }
        while (waitpid(-1, NULL, WNOHANG) > 0) {}
    }
}
