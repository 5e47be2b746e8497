! A cluster of stars under its own gravity. Rank 0 moves the stars, and hetrun computes the
! accelerations from one term, on every CPU core and GPU. Writes the final stars to stars.bin.
!
!     mpifort nbody.f90 $(pkg-config --cflags --libs hetrun-fortran) -o nbody
!     mpirun -np 4 ./nbody STARS STEPS [OPTION]...
program nbody
    use mpi_f08
    use hetrun
    implicit none
    double precision, parameter :: dt = 1d-3, soft = 0.05d0
    ! A star is its position and its mass.
    double precision, allocatable, target :: stars(:, :), pull(:)
    double precision, allocatable :: velocity(:, :)
    character(200), allocatable :: words(:)
    type(hetrun_runtime) :: runtime
    type(hetrun_array) :: array
    type(hetrun_sum) :: job
    integer :: total, steps, own, rank, provided, status, step, axis, i, file

    allocate(words(command_argument_count()))
    if (size(words) < 2) error stop 'usage: nbody STARS STEPS [OPTION]...'
    do i = 1, size(words)
        call get_command_argument(i, words(i))
    end do
    read(words(:2), *) total, steps
    call MPI_Init_thread(MPI_THREAD_FUNNELED, provided)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)

    own = merge(total, 0, rank == 0)
    allocate(stars(4, own), velocity(3, own), pull(total), source=0d0)
    do i = 1, own
        stars(:, i) = [mod((i - 1) * [37, 53, 71], [101, 103, 107]) / 100d0, 1d0 / total]
    end do

    call hetrun_open(runtime, MPI_COMM_WORLD, status, words(3:))
    call check(status)
    call hetrun_register(array, stars, HETRUN_ON_ROOT)
    ! One component of the pull of a star on another. The softening also makes a star's own pull zero.
    job%source = 'real term(const real *item, const real *target) {' // &
                 '    real x = item[0] - target[0], y = item[1] - target[1], z = item[2] - target[2];' // &
                 '    real square = x * x + y * y + z * z + SOFT * SOFT;' // &
                 '    return item[3] * (item[AXIS] - target[AXIS]) / (square * sqrt(square));' // &
                 '}'
    call job%set_parameter('SOFT', soft)
    call job%set_input(array)
    call job%set_targets(array)
    call job%set_result(pull)
    job%to_root = .true.
    job%bound = 400  ! The total mass over SOFT squared, for the option reproducible.

    do step = 1, steps
        ! The stars travel once for the three sums.
        do axis = 1, 3
            call job%set_parameter('AXIS', axis - 1)
            call hetrun_run(runtime, job, status)
            call check(status)
            velocity(axis, :) = velocity(axis, :) + dt * pull(:own)
        end do
        stars(:3, :) = stars(:3, :) + dt * velocity
        call hetrun_mark_changed(array)
    end do

    if (rank == 0) then
        i = 1
        do while (hetrun_warning(runtime, i) /= '')
            print '(2a)', 'warning: ', hetrun_warning(runtime, i)
            i = i + 1
        end do
        open(newunit=file, file='stars.bin', access='stream', status='replace')
        write(file) stars
        close(file)
        ! Each pull has its opposite, so the stars must still have no momentum between them.
        if (abs(sum(velocity)) / total > 1d-10) error stop 'WRONG'
        print '(a, es8.1)', 'ok: the momentum is ', sum(velocity) / total
    end if
    call hetrun_unregister(array)
    call hetrun_close(runtime)
    call MPI_Finalize()

contains

    subroutine check(code)
        integer, intent(in) :: code
        if (code /= HETRUN_OK) call hetrun_abort(code)
    end subroutine
end program
