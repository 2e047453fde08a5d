// Works on files of each kind in quick turns. Each file has a function of its own, so a stack tells
// which file its sample must name. Of two files of one kind, the first gets three times the work.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))

static char block[1 << 20];

static int opened(const char *path, int flags) {
    int file = open(path, flags, 0600);
    if (file < 0) perror(path), exit(1);
    return file;
}

static void load(int file, ssize_t size) {
    if (pread(file, block, size, 0) != size) abort();
}

static void store(int file, ssize_t size) {
    if (pwrite(file, block, size, 0) != size) abort();
}

static void map(int file, size_t size) {
    void *at = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    if (at == MAP_FAILED || munmap(at, size)) abort();
}

static void seal(int file) {
    store(file, 32 << 10);
    if (fsync(file)) abort();
}

FRAME static void trusted_first(int file) { load(file, 32 << 10); }
FRAME static void trusted_second(int file) { load(file, 32 << 10); }
FRAME static void trusted_mapped(int file) { map(file, 32 << 10); }
FRAME static void secret_first(int file) { seal(file); }
FRAME static void secret_second(int file) { seal(file); }
FRAME static void plain_first(int file) { store(file, 256 << 10), load(file, 256 << 10); }
FRAME static void plain_second(int file) { store(file, 256 << 10), load(file, 256 << 10); }
FRAME static void in_memory(int file) { store(file, sizeof block), load(file, sizeof block); }

// Gramine hashes all of a trusted file when it first looks its name up.
FRAME static void trusted_opened(void) { close(opened("/trusted/opened", O_RDONLY)); }

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    const int writing = O_RDWR | O_CREAT;
    struct {
        void (*work)(int);
        int times, file;
    } turns[] = {
        {trusted_first, 3, opened("/trusted/first", O_RDONLY)},
        {secret_first, 3, opened("/secret/first", writing)},
        {plain_first, 3, opened("/plain/first", writing)},
        {trusted_second, 1, opened("/trusted/a folder/second", O_RDONLY)},
        {secret_second, 1, opened("/secret/second", writing)},
        {plain_second, 1, opened("/plain/second", writing)},
        {trusted_mapped, 1, opened("/trusted/mapped", O_RDONLY)},
        {in_memory, 1, opened("/memory/only", writing)},
    };
    for (long round = atol(argv[1]); round > 0; round--)
        for (size_t turn = 0; turn < sizeof turns / sizeof *turns; turn++)
            for (int time = 0; time < turns[turn].times; time++) turns[turn].work(turns[turn].file);
    trusted_opened();
}
