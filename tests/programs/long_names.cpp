// Three methods of one class, whose name is longer than a line and has a word of its own in its
// middle. A fourth is of a class that differs only in that word.

#define SIXTEEN(T) T, T, T, T, T, T, T, T, T, T, T, T, T, T, T, T

namespace storage_engine {

struct WithAnUncommonlyLongName {};
struct Needle {};
struct Thimble {};

template <typename... Policies> struct TransactionalKeyValueStore {
    static inline __attribute__((always_inline)) void spin(long turns)
    {
        for (volatile long turn = 0; turn < turns; turn = turn + 1) {}
    }
    __attribute__((noinline)) static void insert_record() { spin(40000); }
    __attribute__((noinline)) static void lookup_record() { spin(30000); }
    __attribute__((noinline)) static void remove_record() { spin(20000); }
};

template <typename Middle>
using Store = TransactionalKeyValueStore<SIXTEEN(WithAnUncommonlyLongName), Middle,
                                         SIXTEEN(WithAnUncommonlyLongName)>;

} // namespace storage_engine

int main()
{
    using namespace storage_engine;
    for (int round = 0; round < 200; round++) {
        Store<Needle>::insert_record();
        Store<Needle>::lookup_record();
        Store<Needle>::remove_record();
        Store<Thimble>::insert_record();
    }
}
