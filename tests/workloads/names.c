// Leaks, under a name and from a file that try to be markup, commands and separators.
#include <sys/prctl.h>

#include "workload.h"

#line 1 "/src/<img src=x onerror=alert(1)>\"';&amp;\n\033[2J\377</script>.c"
SITE void renamed(void) { filled(malloc(40000), 40000); }

int main(void) {
    prctl(PR_SET_NAME, "<b>\"';\n\033[2J\xc2\x9b\377");
    ready();
    for (int turn = 0; turn < 300; turn++) renamed(), usleep(10 * 1000);
    done();
}
