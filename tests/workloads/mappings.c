// Memory system calls outside the allocator.
#include <sys/shm.h>

#include "workload.h"

SITE void whole(void) { filled(map_anonymous(3 * MIB + 1, 0), 3 * MIB); }
SITE void unmapped(void) { CHECK(munmap(filled(map_anonymous(MIB, 0), MIB), MIB) == 0); }

SITE void with_hole(void) {
    char *start = filled(map_anonymous(10 * PAGE, 0), 10 * PAGE);
    CHECK(munmap(start + 3 * PAGE, 2 * PAGE + 1) == 0);
}

SITE void survives_failure(void) {
    char *start = filled(map_anonymous(5 * PAGE, 0), 5 * PAGE);
    CHECK(munmap(start + 1, PAGE) != 0);
    CHECK(munmap(start, SIZE_MAX / 2) != 0);
    CHECK(mremap(start, 5 * PAGE, SIZE_MAX / 2, 0) == MAP_FAILED);
    CHECK(mmap(start, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
}

SITE char *remapped_away(size_t size) { return filled(map_anonymous(size, 0), size); }
SITE void grown(void) { CHECK(mremap(remapped_away(MIB), MIB, 8 * MIB, MREMAP_MAYMOVE) != MAP_FAILED); }
SITE void shrunk(void) { CHECK(mremap(remapped_away(MIB), MIB, 6 * PAGE, 0) != MAP_FAILED); }

SITE char *overlaid(void) { return keep(map_anonymous(20 * PAGE, 0)); }

SITE void overlay(void) {
    char *place = overlaid() + 4 * PAGE;
    CHECK(mmap(place, 9 * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == place);
}

SITE void raw(void) {
    long result = SYS_mmap;
    register long flags __asm__("r10") = MAP_PRIVATE | MAP_ANONYMOUS, file __asm__("r8") = -1, offset __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(0L), "S"(13 * PAGE), "d"((long)(PROT_READ | PROT_WRITE)), "r"(flags), "r"(file), "r"(offset)
                     : "rcx", "r11", "memory");
    CHECK(result > 0);
}

SITE void by_sbrk(void) {
    CHECK(sbrk(17 * PAGE) != (void *)-1);
    CHECK(sbrk(-2 * PAGE) != (void *)-1);
}

SITE char *by_shmat(void) {
    int segment = shmget(IPC_PRIVATE, 19 * PAGE, 0600);
    char *start = shmat(segment, NULL, 0);
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0);
    return filled(start, 19 * PAGE);
}

SITE void detached(void) { CHECK(shmdt(by_shmat()) == 0); }

int main(void) {
    ready();
    whole(), unmapped(), with_hole(), survives_failure(), grown(), shrunk(), overlay(), raw(), by_sbrk();
    by_shmat(), detached();
    done();
}
