// A library that replaces the allocator, and never reuses a block.
#include <stddef.h>

static _Alignas(16) char room[1 << 20];
static size_t used;

void *malloc(size_t size) {
    used += (size + 15) & ~(size_t)15;
    return room + used - size;
}

__attribute__((noipa)) void free(void *block) { __asm__ volatile("" : : "r"(block)); }
