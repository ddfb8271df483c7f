// A 32-bit program that needs no 32-bit C library: it says "ready", and waits for a byte.
static void call(int number, int first, const char *second, int third) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
}

void _start(void) {
    char byte;
    call(4, 1, "ready\n", 6);
    call(3, 0, &byte, 1);
    call(1, 0, 0, 0);
}
