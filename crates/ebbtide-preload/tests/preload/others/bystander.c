// Never uses CUDA, and prints what a preloaded library could have changed.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    return closedir(folder), count;
}

static void look_up(void *handle, const char *name) {
    Dl_info found = {.dli_fname = "nowhere"};
    void *address = dlsym(handle, name);
    const char *error = dlerror();
    if (address) dladdr(address, &found);
    printf("%s is in %s; error: %s\n", name, found.dli_fname, error ? error : "none");
}

int main(void) {
    printf("%d threads, %d files\n", entries("/proc/self/task"), entries("/proc/self/fd"));
    printf("driver loaded: %d\n", !!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
    void *maths = dlopen("libm.so.6", RTLD_LAZY);
    look_up(maths, "cos");
    look_up(maths, "cuMemAllocAsync");
    look_up(RTLD_NEXT, "puts");
    look_up(RTLD_DEFAULT, "no_such_function");
    look_up(RTLD_DEFAULT, "cuInit");
    printf("driver found: %s\n", dlopen("libcuda.so", RTLD_LAZY) ? "yes" : dlerror());
}
