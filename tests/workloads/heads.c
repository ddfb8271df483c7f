// It fails unless the first bytes of the allocator's main functions, which a hot patcher would copy, stay as they are.
#include "workload.h"

enum { FUNCTIONS = 4, BYTES = 14 };

int main(void) {
    const void *functions[FUNCTIONS] = {keep(malloc), keep(free), keep(calloc), keep(realloc)};
    char heads[FUNCTIONS][BYTES];
    for (int index = 0; index < FUNCTIONS; index++) memcpy(heads[index], functions[index], BYTES);
    ready();
    for (int index = 0; index < FUNCTIONS; index++) CHECK(memcmp(heads[index], functions[index], BYTES) == 0);
    done();
}
