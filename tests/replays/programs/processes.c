/* Forks, executes another program, and maps one library over another. It needs no C library.
 *
 * The build with -DAFTER_EXEC is that other program. It has other functions at the same addresses. */
#include "linux.h"

enum { TURNS = 4000000, ELF_ENTRY = 24, LIBRARY = 0x20000000, LIBRARY_BYTES = 3 * PAGE };

#ifdef AFTER_EXEC

static FRAME void after_exec(void) { spin(TURNS); }

FRAME void program_main(char **arguments)
{
    (void)arguments;
    after_exec();
    exit_with(0);
}

#else

typedef void library_entry(word turns);

static FRAME void before_fork(void) { spin(TURNS); }
static FRAME void in_child(void) { spin(TURNS); }
static FRAME void call_first(library_entry *entry) { entry(TURNS); }
static FRAME void call_second(library_entry *entry) { entry(TURNS); }

/* The code of these libraries is their second page, in the file as in memory. */
static FRAME library_entry *map_library(const char *path)
{
    word file = must(SYS_OPEN, (word)path, 0, 0, 0, 0);
    word start = must(SYS_MMAP, LIBRARY, LIBRARY_BYTES, PROT_READ, MAP_PRIVATE | MAP_FIXED, file);
    must(SYS_MPROTECT, start + PAGE, PAGE, PROT_READ | PROT_EXEC, 0, 0);
    return (library_entry *)(start + *(word *)(start + ELF_ENTRY));
}

FRAME void program_main(char **arguments)
{
    before_fork();
    if (!must(SYS_FORK, 0, 0, 0, 0, 0)) {
        in_child();
        must(SYS_EXECVE, (word)"after-exec", (word)arguments, 0, 0, 0);
    }
    int status = 0;
    must(SYS_WAIT4, -1, (word)&status, 0, 0, 0);
    call_first(map_library("first.so"));
    call_second(map_library("second.so"));
    exit_with(status != 0);
}

#endif
