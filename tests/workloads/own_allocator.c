// An allocator of the program's own, which cuts blocks from one slab of malloc's and never reuses them.
#include "workload.h"

static char *next;

SITE void *slab_malloc(size_t size) {
    if (next == NULL) next = malloc(64 * MIB);
    next += size;
    return next - size;
}

SITE void slab_free(void *block) { keep(block); }

SITE void kept(void) { filled(slab_malloc(1000), 1000); }
SITE void temporary(void) { slab_free(filled(slab_malloc(2000), 2000)), keep(NULL); }

int main(void) {
    ready();
    for (int round = 0; round < 100; round++) kept(), temporary();
    done();
}
