#!/usr/bin/env bash
# From a folder that all nodes share: sbatch train.slurm T5_training.py [script flags]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# Seconds that ranks get to save after SIGTERM. torchrun's --shutdown-timeout, as a variable.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
# torchrun would leave each rank one core, too few for an offloaded optimizer.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((SLURM_CPUS_ON_NODE + 7) / 8))}
# If a node's name leads to another network than the cluster's, or to 127.0.1.1, also set
# GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. With a warm model cache, set HF_HUB_OFFLINE=1.
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# A requeued job keeps its id, so it finds its own checkpoints.
# Without --kill-on-bad-exit, a node would wait for the time limit if another has crashed.
srun --kill-on-bad-exit=1 torchrun --nnodes="$SLURM_NNODES" --nproc_per_node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$head_node:29500" --rdzv-id="$SLURM_JOB_ID" \
  "$1" --output-dir "runs/slurm-$SLURM_JOB_ID" --resume --save-every 500 --keep-last 2 "${@:2}" &
training=$!

# Five minutes before the time limit: have the ranks save, then queue the job again.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait "$training"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$training"
