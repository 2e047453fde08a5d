/* Preloaded into the profiler, it makes each read of a file called "unanswered" wait for good, as
 * on a network's file system whose server has gone. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pread64(int fd, void *bytes, size_t len, off64_t at)
{
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/unanswered"))
        for (;;)
            pause();
    return syscall(SYS_pread64, fd, bytes, len, at);
}
