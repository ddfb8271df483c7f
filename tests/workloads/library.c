#include "workload.h"

SITE void *library_allocate(size_t size) { return keep(malloc(size)); }
SITE void *library_map(size_t size) { return filled(map_anonymous(size, 0), size); }
