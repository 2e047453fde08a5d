/* Runs WebAssembly under Wasmtime, which calls back into the host.
 * Usage: wasm_host plain|fiber ROUNDS [map]
 * It declares what it needs of Wasmtime's C interface, since the Python package has no headers. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct vector { size_t len; void *items; };
/* These are at least as large as Wasmtime's. */
struct handle { size_t words[8]; };
struct external { unsigned char kind; struct handle of; };

void *wasm_config_new(void), *wasm_engine_new_with_config(void *);
void wasmtime_config_profiler_set(void *, unsigned char);
void wasmtime_config_parallel_compilation_set(void *, bool);
void *wasmtime_store_new(void *, void *, void *), *wasmtime_store_context(void *);
void *wasmtime_wat2wasm(const char *, size_t, struct vector *);
void *wasmtime_module_new(void *, void *, size_t, void **);
void *wasm_functype_new(struct vector *, struct vector *);
void wasmtime_func_new(void *, void *, void *(*)(void), void *, void *, struct handle *);
void *wasmtime_instance_new(void *, void *, struct external *, size_t, struct handle *, void **);
bool wasmtime_instance_export_get(void *, struct handle *, const char *, size_t, struct external *);
void *wasmtime_func_call(void *, struct handle *, void *, size_t, void *, size_t, void **);
void *wasmtime_func_call_async(void *, struct handle *, void *, size_t, void *, size_t, void **, void **);
bool wasmtime_call_future_poll(void *);
void wasmtime_call_future_delete(void *);

enum { PERF_MAP = 3 };

static const char MODULE[] =
    "(module (import \"\" \"\" (func $host))"
    " (func $chain3 (param i32) (result i32) (i32.mul (local.get 0) (local.get 0)))"
    " (func $chain2 (param i32) (result i32) (call $chain3 (call $chain3 (local.get 0))))"
    " (func $chain1 (param i32) (result i32) (call $chain2 (call $chain2 (local.get 0))))"
    " (func $chain0 (export \"run\") (local i32)"
    "  (loop (drop (call $chain1 (local.get 0)))"
    "   (if (i32.eqz (i32.and (local.get 0) (i32.const 15))) (then (call $host)))"
    "   (br_if 0 (i32.lt_u (local.tee 0 (i32.add (local.get 0) (i32.const 1))) (i32.const 100000))))))";

static void *in_host(void) {
    for (volatile int i = 0; i < 30; i++) {}
    return NULL;
}

int main(int count, char **arguments) {
    if (count < 3) return 2;
    void *config = wasm_config_new(), *module, *trap = NULL, *error = NULL;
    wasmtime_config_parallel_compilation_set(config, false);
    if (count > 3) wasmtime_config_profiler_set(config, PERF_MAP);
    void *engine = wasm_engine_new_with_config(config);
    void *store = wasmtime_store_context(wasmtime_store_new(engine, NULL, NULL));
    struct vector wasm, parameters = {0}, results = {0};
    struct external host = {0}, run;
    struct handle instance;
    wasmtime_func_new(store, wasm_functype_new(&parameters, &results), in_host, NULL, NULL, &host.of);
    if (wasmtime_wat2wasm(MODULE, strlen(MODULE), &wasm) ||
        wasmtime_module_new(engine, wasm.items, wasm.len, &module) ||
        wasmtime_instance_new(store, module, &host, 1, &instance, &trap) ||
        !wasmtime_instance_export_get(store, &instance, "run", 3, &run))
        return 1;

    puts("ready");
    fflush(stdout);
    for (int round = atoi(arguments[2]); round > 0 && !trap && !error; round--) {
        if (strcmp(arguments[1], "fiber")) {
            error = wasmtime_func_call(store, &run.of, NULL, 0, NULL, 0, &trap);
        } else {
            void *future = wasmtime_func_call_async(store, &run.of, NULL, 0, NULL, 0, &trap, &error);
            while (!wasmtime_call_future_poll(future)) {}
            wasmtime_call_future_delete(future);
        }
    }
    return trap || error;
}
