// Runs the program as Python runs a module: it and the driver stay out of the global scope.
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **arguments) {
    void *plugin = dlopen(PLUGIN, RTLD_NOW | RTLD_LOCAL);
    if (!plugin) return fprintf(stderr, "%s\n", dlerror()), 1;
    int (*run)(int, char **) = dlsym(plugin, "main");
    return run(count, arguments);
}
