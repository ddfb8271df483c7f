// An allocator that yields to another coroutine in the middle of each call, and that one allocates too.
// With HOOK, it is the program that yields, when the allocator in hooked.c calls it.
#include <ucontext.h>

#include "workload.h"

void *__libc_malloc(size_t), __libc_free(void *);

static ucontext_t contexts[2];
static int running, is_switching;
static char second_stack[64 * KIB];

void before_malloc(void) {
    if (is_switching) {
        running = !running;
        swapcontext(&contexts[!running], &contexts[running]);
    }
}

#ifndef HOOK
SITE void *malloc(size_t size) { return before_malloc(), keep(__libc_malloc(size)); }

SITE void free(void *block) { __libc_free(block), keep(NULL); }
#endif

SITE void kept(void) { filled(malloc(50000), 50000); }

static void second(void) {
    for (;;) kept();
}

int main(void) {
    getcontext(&contexts[1]);
    contexts[1].uc_stack = (stack_t){.ss_sp = second_stack, .ss_size = sizeof second_stack};
    makecontext(&contexts[1], second, 0);
    ready();
    is_switching = 1;
    for (int turn = 0; turn < 100; turn++) kept();
    done();
}
