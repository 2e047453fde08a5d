// Generates two functions, runs `first` twice as long as `second`, and names them as a runtime would.
//
//   named_code WAY [FILE]
//
//   map      writes each line of /tmp/perf-PID.map before the code runs
//   exit     writes that file only at its end
//   reuse    is like `map`, but puts both functions at one address
//   dump     puts both at one address, and writes jit-PID.dump through a buffer, with lines
//   fork     is like `map`, but a child runs `second`
//
// FILE takes the place of the usual path. The program prints its pid.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// push rbp; mov rbp, rsp; 1: dec rdi; jnz 1b; pop rbp; ret
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};
enum { LOOP_OFFSET = 4, CODE_LOAD = 0, DEBUG_INFO = 2 };

static uint64_t nanos(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

__attribute__((noinline)) static void run(unsigned char *code, int milliseconds) {
    uint64_t end = nanos(CLOCK_PROCESS_CPUTIME_ID) + milliseconds * 1000000ull;
    while (nanos(CLOCK_PROCESS_CPUTIME_ID) < end) {
        ((void (*)(long))code)(2000000);
    }
}

static FILE *create(const char *path) {
    FILE *file = fopen(path, "w");
    if (!file) {
        perror(path);
        exit(1);
    }
    return file;
}

static void write_line(FILE *map, unsigned char *code, const char *name) {
    fprintf(map, "%lx %zx %s /app/rules.src:10:1\n", (unsigned long)code, sizeof CODE, name);
    fflush(map);
}

static void write_records(FILE *dump, unsigned char *code, const char *name, uint64_t index) {
    static const char source[] = "/app/rules.src";
    uint64_t at = (uint64_t)code, now = nanos(CLOCK_MONOTONIC), name_len = strlen(name) + 1;
    uint64_t lines[] = {DEBUG_INFO | (32 + 2 * (16 + sizeof source)) << 32, now, at, 2};
    fwrite(lines, sizeof lines, 1, dump);
    for (uint64_t row = 0; row < 2; row++) {
        fwrite((uint64_t[]){at + row * LOOP_OFFSET, 10 + row}, 16, 1, dump);
        fwrite(source, sizeof source, 1, dump);
    }
    uint64_t len = 56 + name_len + sizeof CODE;
    uint64_t load[] = {CODE_LOAD | len << 32, now, getpid(), at, at, sizeof CODE, index};
    fwrite(load, sizeof load, 1, dump);
    fwrite(name, name_len, 1, dump);
    fwrite(CODE, sizeof CODE, 1, dump);
}

int main(int count, char **words) {
    const char *way = count > 1 ? words[1] : "map", *names[] = {"first", "second"};
    int is_dump = !strcmp(way, "dump"), is_late = !strcmp(way, "exit");
    char usual[64];
    snprintf(usual, sizeof usual, is_dump ? "jit-%d.dump" : "/tmp/perf-%d.map", getpid());
    const char *path = count > 2 ? words[2] : usual;
    printf("%d\n", getpid());
    fflush(stdout);

    int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
    unsigned char *page = mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char *places[] = {page + 64, page + (is_dump || !strcmp(way, "reuse") ? 64 : 128)};
    FILE *file = is_late ? NULL : create(path);
    if (is_dump) {
        fwrite((uint32_t[10]){0x4a695444, 1, 40, 62, 0, getpid()}, 40, 1, file);
    }
    for (int index = 0; index < 2; index++) {
        memcpy(places[index], CODE, sizeof CODE);
        if (is_dump) {
            write_records(file, places[index], names[index], index);
        } else if (file) {
            write_line(file, places[index], names[index]);
        }
        if (index == 1 && !strcmp(way, "fork") && fork() > 0) {
            return wait(NULL) < 0;
        }
        run(places[index], index == 0 ? 600 : 300);
    }
    if (is_late) {
        file = create(path);
        write_line(file, places[0], names[0]);
        write_line(file, places[1], names[1]);
    }
    return fclose(file);
}
