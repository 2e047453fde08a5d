// Makes known numbers of system calls on the file that it is given, and then works and waits.
// Under Gramine, several of these calls reach their handlers by a tail call.
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REPEAT(times, condition)                                                                   \
    for (long turn = 0; turn < (times); turn++)                                                    \
        if (!(condition)) abort()

static char block[4096], large[1 << 16];

__attribute__((noinline)) static void in_application(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
}

__attribute__((noinline)) static void in_library(long turns) {
    size_t (*volatile length)(const char *) = strlen;
    memset(large, 'x', sizeof large - 1);
    REPEAT(turns, length(large) == sizeof large - 1);
}

// known_calls FILE SCALE
int main(int count, char **arguments) {
    if (count != 3) return 2;
    const char *path = arguments[1];
    long scale = atol(arguments[2]);
    int file = open(path, O_RDWR), ends[2];
    struct stat status;
    if (file < 0 || pipe(ends) != 0) return 1;

    REPEAT(3000 * scale, pwrite(file, block, sizeof block, 0) == sizeof block);
    REPEAT(2000 * scale, pread(file, block, sizeof block, 0) == sizeof block);
    REPEAT(1000 * scale, lseek(file, 0, SEEK_SET) == 0 && write(file, block, 512) == 512);
    REPEAT(600, fsync(file) == 0);
    REPEAT(400, fdatasync(file) == 0);
    REPEAT(4000 * scale, fstatat(AT_FDCWD, path, &status, 0) == 0);
    REPEAT(4000 * scale, access(path, R_OK) == 0);
    in_application(4000000 * scale);
    in_library(1000 * scale);

    struct pollfd silent = {.fd = ends[0], .events = POLLIN};
    return poll(&silent, 1, 200);
}
