#include <new>
#include <vector>

#include "workload.h"

namespace shop {
template <typename Item> struct Basket {
    SITE void fill(int count) { keep(new Item[count]); }
};

SITE void by_vector() { keep(new std::vector<long>(100)); }
SITE void deleted() { delete static_cast<long *>(keep(new long)); }

// A return probe on operator new would turn this into an abort.
SITE void survives_bad_alloc(size_t size) {
    try {
        keep(new char[size]);
        _exit(99);
    } catch (const std::bad_alloc &) {
    }
}
}  // namespace shop

int main() {
    ready();
    shop::Basket<int>().fill(250);
    shop::by_vector(), shop::deleted(), shop::survives_bad_alloc(SIZE_MAX / 4);
    done();
}
