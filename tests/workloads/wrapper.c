// A preloaded allocator that puts a header before each of glibc's blocks.
#include "workload.h"

enum { HEADER = 32 };

void *__libc_malloc(size_t);
void __libc_free(void *);

void *malloc(size_t size) {
    char *block = __libc_malloc(size + HEADER);
    return block ? block + HEADER : NULL;
}

void free(void *block) {
    if (block) __libc_free((char *)block - HEADER);
}
