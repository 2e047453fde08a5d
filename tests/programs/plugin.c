/* A library whose one working function is called NAME. Two builds differ in nothing else. */
#include "../enclaves/workload.h"

static FRAME void NAME(word turns) { spin(turns); }

FRAME void plugin_entry(word turns) { NAME(turns); }
