// Keeps a function and its name.
#define FRAME __attribute__((noipa))

#define SPIN(steps) for (volatile long step = 0; step < (steps); step++)
