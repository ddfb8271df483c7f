// Keeps a block at each of 50,176 stacks of about 20 frames: 196 ways to each of 256 functions.
#include "workload.h"

typedef void Step(unsigned path);

#define TIMES_4(each, prefix) each(prefix##0) each(prefix##1) each(prefix##2) each(prefix##3)
#define TIMES_16(each, p) TIMES_4(each, p##0) TIMES_4(each, p##1) TIMES_4(each, p##2) TIMES_4(each, p##3)
#define TIMES_64(each, p) TIMES_16(each, p##0) TIMES_16(each, p##1) TIMES_16(each, p##2) TIMES_16(each, p##3)
#define TIMES_256(each, p) TIMES_64(each, p##0) TIMES_64(each, p##1) TIMES_64(each, p##2) TIMES_64(each, p##3)
#define LISTED(name) name,

#define LEAF(name) \
    SITE void name(unsigned path) { filled(malloc(64 + path % 997), 64); }
TIMES_256(LEAF, leaf_)
static Step *const leaves[] = {TIMES_256(LISTED, leaf_)};

SITE void descend(unsigned path, int depth) {
    if (depth == 0) leaves[path % 256](path);
    else descend(path, depth - 1);
    keep(NULL);
}

#define INNER(name) \
    SITE void name(unsigned path) { descend(path, 12), keep(NULL); }
TIMES_16(INNER, inner_)
static Step *const inners[] = {TIMES_16(LISTED, inner_)};

#define OUTER(name) \
    SITE void name(unsigned path) { inners[path / 256 % 14](path), keep(NULL); }
TIMES_16(OUTER, outer_)
static Step *const outers[] = {TIMES_16(LISTED, outer_)};

int main(void) {
    ready();
    for (unsigned path = 0; path < 14 * 14 * 256; path++) {
        outers[path / 256 / 14](path);
        // A new call site sends its stack's memory until the tracer has learnt it.
        if (path < 512 || path % 256 < 2) usleep(1000);
    }
    done();
}
