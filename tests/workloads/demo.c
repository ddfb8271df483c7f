// A small server with a leak: sessions that fail to log in are never closed.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct session {
    char *buffer;
};

static void *volatile last_used;

__attribute__((noipa)) static struct session *open_session(void) {
    struct session *session = malloc(sizeof *session);
    session->buffer = malloc(64 * 1024);
    memset(session->buffer, 1, 64 * 1024);
    return session;
}

__attribute__((noipa)) static void close_session(struct session *session) {
    free(session->buffer);
    free(session);
}

// A decoy: it allocates much more, and keeps nothing.
__attribute__((noipa)) static void render_page(void) {
    last_used = memset(malloc(100 * 1024), 1, 100 * 1024);
    free(last_used);
}

__attribute__((noipa)) static int handle_request(int number) {
    struct session *session = open_session();
    if (number % 3 == 0) return -1;
    render_page();
    close_session(session);
    return 0;
}

int main(void) {
    for (int number = 0; number < 2000; number++) {
        handle_request(number);
        usleep(2000);
    }
}
