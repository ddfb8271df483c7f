// `patcher HOW` redirects an allocator by writing a jump over its first bytes, as hooking libraries do. It does so
// "before" or "after" the attach to the C library's malloc. With "copying" it does so after the attach to a malloc of
// its own, and goes on running the overwritten instructions from a copy.
#include "workload.h"

#define PATCH_BYTES 14

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), __libc_free(void *), *own_malloc(size_t);

// It starts as compiled functions do, and an instruction ends where the patch does.
__asm__(".text; .p2align 4; .globl own_malloc; .type own_malloc, @function\n"
        "own_malloc: .cfi_startproc\n"
        "push %r12; .cfi_adjust_cfa_offset 8; push %rbp; .cfi_adjust_cfa_offset 8; push %rbx; .cfi_adjust_cfa_offset 8\n"
        "mov %rdi, %rbx; sub $16, %rsp; .cfi_adjust_cfa_offset 16; mov %rdi, %rbp\n"
        "test %rdi, %rdi; jne 1f; inc %rdi\n"
        "1: call __libc_malloc@PLT\n"
        "add $16, %rsp; pop %rbx; pop %rbp; pop %r12; .cfi_def_cfa_offset 8; ret\n"
        ".cfi_endproc; .size own_malloc, . - own_malloc");

SITE void own_free(void *block) { __libc_free(block), keep(NULL); }

static void *(*original)(size_t);
static long redirected;

static void *replacement(size_t size) { return redirected++, original ? original(size) : __libc_calloc(1, size); }

static void write_jump(unsigned char *from, void *to) {
    unsigned char jump[PATCH_BYTES] = {0xff, 0x25};
    memcpy(jump + 6, &to, sizeof to);
    memcpy(from, jump, sizeof jump);
}

static void patch(unsigned char *function, int copies) {
    if (copies) {
        unsigned char *copy = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        write_jump((unsigned char *)memcpy(copy, function, PATCH_BYTES) + PATCH_BYTES, function + PATCH_BYTES);
        original = (void *(*)(size_t))copy;
    }
    void *page = (void *)((uintptr_t)function & -PAGE);
    const size_t length = function + PATCH_BYTES - (unsigned char *)page;
    CHECK(mprotect(page, length, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    write_jump(function, replacement);
    CHECK(mprotect(page, length, PROT_READ | PROT_EXEC) == 0);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    const int is_early = strcmp(arguments[1], "before") == 0, copies = strcmp(arguments[1], "copying") == 0;
    void *(*allocate)(size_t) = keep(copies ? own_malloc : malloc);
    if (is_early) patch((unsigned char *)allocate, 0);
    ready();
    if (!is_early) patch((unsigned char *)allocate, copies);
    // Long enough for a census, and for another window.
    for (int second = 0; second < 2; second++) {
        for (int call = 0; call < 5000; call++) free(filled(allocate(100), 100));
        pause_for_tracer();
    }
    CHECK(redirected == 10000);
    done();
}
