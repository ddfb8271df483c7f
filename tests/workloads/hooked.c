// A preloaded allocator that first calls a function of the program's, if that has one.
#include "workload.h"

void *__libc_malloc(size_t), __libc_free(void *);
__attribute__((weak)) void before_malloc(void);

void *malloc(size_t size) {
    if (before_malloc) before_malloc();
    return keep(__libc_malloc(size));
}

void free(void *block) { __libc_free(block), keep(NULL); }
