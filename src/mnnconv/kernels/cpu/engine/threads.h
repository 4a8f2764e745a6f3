/* A pool of threads that share the tasks of one job at a time. */
#pragma once

#include "../kernel.h"

typedef struct thread_pool thread_pool;

/* Computes one task. `thread` is 0 on the caller's thread and below the pool's size on the others. */
typedef void task_function(void *job, isize task, isize thread);

/* `size` counts the caller. Threads start at first use. Gives NULL when out of memory. */
thread_pool *pool_create(isize size);
void pool_destroy(thread_pool *pool);

/* Takes the pool for a series of jobs, or returns false if another caller has it. It also restarts the threads that a
   fork has lost. Calls of these two must not overlap: the binding makes them under the interpreter lock. */
bool pool_acquire(thread_pool *pool);
void pool_release(thread_pool *pool);

/* Returns when tasks [0, count) are all done. */
void pool_run(thread_pool *pool, task_function *function, void *job, isize count);
