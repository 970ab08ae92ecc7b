#!/usr/bin/env bash
# Try this checkout on a Windows build of Python, under Wine. It is run by hand, on x86-64 Linux.
#
#   tests/wine.sh FOLDER                 the demos, the workshop's first hour and the quick tests
#   tests/wine.sh FOLDER -m pytest -q    any other arguments go to python.exe
#
# FOLDER holds that Python and Wine's own files. The first run fills it, which takes a few minutes.
# It needs micromamba, pip, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
#
# Wine is not Windows: it has no PowerShell, no real console and no real access lists.
set -euo pipefail
folder=$(realpath -m "${1:?Name a folder to keep the Windows Python in.}")
shift
cd "$(dirname "$0")/.."

windows_path() { echo "Z:${1//\//\\}"; }

install_python() {
    local packages=$folder/python/Lib/site-packages
    rm -rf "$folder/python"
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --root-prefix "$folder/mamba" \
        --prefix "$folder/python" --platform win-64 --channel conda-forge python=3.12
    # pip reads markers for this machine, so the packages that only Windows needs are named.
    python3 -m pip install -q --no-compile --target "$packages" --platform win_amd64 \
        --python-version 3.12 --only-binary=:all: 'mcp<3' pywin32 colorama \
        pytest pytest-timeout hypothesis
    # Wine 8 lacks CopyFile2 and a function that _wmi calls. Python can do without both.
    printf 'import _winapi\ndel _winapi.CopyFile2\n' >"$packages/sitecustomize.py"
    rm "$folder/python/DLLs/_wmi.pyd"
}

install_wine() {
    wineboot --init
    wine winecfg -v win10
    # It also lacks ProcessPrng, which pydantic_core needs. This DLL forwards it to an older name.
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' \
        >"$folder/prng.def"
    x86_64-w64-mingw32-as -o "$folder/empty.o" /dev/null
    x86_64-w64-mingw32-ld --shared -e 0 "$folder/empty.o" "$folder/prng.def" \
        -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
}

# Wine's services inherit its output and keep it open, so nothing may wait for that pipe to close.
windows_python() {
    local log=$folder/$$.log
    echo "== python $*"
    : >"$log"
    timeout 3600 wine "$folder/python/python.exe" "$@" </dev/null > >(cat >"$log") 2>&1 &
    tail --follow --lines +1 --pid $! "$log"
    rm "$log"
    wait $!
}

[[ -f $folder/ready ]] || install_python
mkdir -p "$folder/home"
export HOME=$folder/home WINEPREFIX=$folder/wine WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe='
WINEPATH="$(windows_path "$folder/python");$(windows_path "$folder/python/Library/bin")"
PYTHONPATH=$(windows_path "$PWD")
export WINEPATH PYTHONPATH
[[ -f $folder/ready ]] || install_wine >"$folder/wine.log" 2>&1
touch "$folder/ready"

if (($#)); then
    windows_python "$@"
    exit
fi
windows_python -m coffee_agent demo
windows_python -m triage_agent demo
windows_python -m need_coffee demo
windows_python examples/refund_agent.py demo
windows_python -m pytest -q -m slow -k first_hour tests/commands/test_workshop.py
windows_python -m pytest -q --tb=short
