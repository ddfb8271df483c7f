// Loads rows with a small index entry between each two, and then frees every row. The entries keep the heap from
// shrinking. Arguments: seconds, and optionally "fixed", which takes the entries from a slab.
#include "../workload.h"

enum { ROWS = 14000, ROW = 16 << 10, ENTRY = 48 };
static void *rows[ROWS];
static char slab[ROWS][ENTRY];

SITE void *load_row(void) { return filled(malloc(ROW), ROW); }

SITE void index_row(int row, int is_fixed) {
    filled(is_fixed ? slab[row] : malloc(ENTRY), ENTRY);  // LINE entry
}

int main(int count, char **arguments) {
    ready();
    double half = atof(arguments[1]) / 2, start = seconds();
    for (int row = 0; row < ROWS; row++) {
        rows[row] = load_row();
        index_row(row, count > 2);
        while (seconds() < start + half * row / ROWS) usleep(500);
    }
    for (int row = ROWS; row-- > 0;) free(rows[row]);
    for (; seconds() < start + 2 * half; usleep(500)) free(load_row());
    done();
}
