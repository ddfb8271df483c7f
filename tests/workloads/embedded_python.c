// Runs a script with the shared Python library that it is given. Arguments: the library, and the script.
#include <dlfcn.h>

#include "workload.h"

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL);
    CHECK(library != NULL);
    int (*run)(int, char **) = dlsym(library, "Py_BytesMain");
    return run(count - 1, arguments + 1);
}
