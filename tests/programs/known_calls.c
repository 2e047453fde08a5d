// Makes known numbers of system calls on the file that it is given, works between them, and then waits.
// Under Gramine, several of these calls reach their handlers by a tail call.
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char block[4096], large[1 << 16];
static const char *path;
static int file;
static struct stat status;

// Each call has a function of its own, so a stack shows which it is without the profiler's help.
#define MAKE(call, success)                                                                        \
    __attribute__((noipa)) static void make_##call(void) {                                         \
        if (!(success)) abort();                                                                   \
    }

MAKE(pwrite64, pwrite(file, block, sizeof block, 0) == sizeof block)
MAKE(pread64, pread(file, block, sizeof block, 0) == sizeof block)
MAKE(lseek, lseek(file, 0, SEEK_SET) == 0)
MAKE(write, write(file, block, 512) == 512)
MAKE(fsync, fsync(file) == 0)
MAKE(fdatasync, fdatasync(file) == 0)
MAKE(newfstatat, fstatat(AT_FDCWD, path, &status, 0) == 0)
MAKE(access, access(path, R_OK) == 0)

// known_calls FILE ROUNDS
int main(int count, char **arguments) {
    size_t (*volatile length)(const char *) = strlen;
    int ends[2];
    if (count != 3 || (file = open(path = arguments[1], O_RDWR)) < 0 || pipe(ends) != 0) return 1;
    memset(large, 'x', sizeof large - 1);

    for (long rounds = atol(arguments[2]); rounds > 0; rounds--) {
        make_lseek(), make_write(), make_fsync(), make_fdatasync();
        for (int turn = 0; turn < 3; turn++) make_pwrite64(), make_pread64();
        for (int turn = 0; turn < 20; turn++) make_newfstatat(), make_access();
        for (int turn = 0; turn < 6; turn++) length(large);
        for (volatile int turn = 0; turn < 10000; turn++) {}
    }
    struct pollfd silent = {.fd = ends[0], .events = POLLIN};
    return poll(&silent, 1, 200);
}
