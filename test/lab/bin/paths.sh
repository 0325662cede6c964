# shellcheck shell=bash disable=SC2034
# Where the lab lives. The other scripts source this.
lab=${LAB_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/npid-lab}
root=$lab/root
bin=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
