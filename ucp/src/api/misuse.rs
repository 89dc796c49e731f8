//! Misuse that must not compile. Each case is the body of a function that gets a worker, an endpoint and a
//! multi-thread worker, and the first shows that nothing else about that function is wrong.

macro_rules! cases {
    ($($name:ident $expected:literal { $($body:tt)* })*) => {$(
        #[doc = concat!(
            "```", $expected, "\n",
            "use ucp::*;\n",
            "const TAG: Tag = Tag(1);\n",
            "fn case(worker: Worker, endpoint: Endpoint, shared: Worker<Multi>) {", stringify!($($body)*), "}\n",
            "```"
        )]
        mod $name {}
    )*};
}

cases! {
    proper_use_compiles "" {
        let (mut data, mut room) = (vec![0; 8], [0u8; 8]);
        worker.scope(|scope| {
            std::mem::forget(worker.receive(TAG, scope.lend(&mut room)));
            endpoint.send(TAG, scope.lend(&data)).detach()
        });
        data.clear();
        std::mem::forget(endpoint.send(TAG, Vectored::new(vec![data])));
        let (alone, together) = (std::rc::Rc::new(0), std::sync::Arc::new(0));
        worker.on_active(AmId(1), move |_| drop(alone.clone()));
        shared.on_active(AmId(1), move |_| drop(together.clone()));
        std::thread::spawn(move || drop(shared));
    }

    a_request_cannot_borrow_what_may_be_freed "compile_fail,E0597" {
        let data = vec![0; 8];
        std::mem::forget(endpoint.send(TAG, &data[..]));
    }

    a_block_does_not_show_the_region_of_its_pool "compile_fail,E0616" {
        fn region_behind(block: &impl Grantable) -> &Region {
            block.place().1
        }
    }

    a_request_cannot_borrow_room_on_the_stack "compile_fail,E0597" {
        let mut room = [0u8; 8];
        std::mem::forget(worker.receive(TAG, &mut room));
    }

    a_request_cannot_hold_borrowed_parts "compile_fail,E0597" {
        let data = vec![0; 8];
        std::mem::forget(endpoint.send(TAG, Vectored::new(vec![&data[..]])));
    }

    a_buffer_cannot_be_touched_while_a_request_has_it "compile_fail,E0382" {
        let mut data = vec![0; 8];
        let send = endpoint.send(TAG, data);
        data[0] = 1;
    }

    an_array_that_would_move_cannot_be_received_into "compile_fail,E0277" {
        worker.receive(TAG, [0u8; 8]);
    }

    shared_bytes_cannot_be_received_into "compile_fail,E0277" {
        worker.receive(TAG, std::sync::Arc::<[u8]>::from([0; 8]));
    }

    lent_room_cannot_be_read_within_its_scope "compile_fail,E0502" {
        let mut room = vec![0; 8];
        worker.scope(|scope| {
            std::mem::forget(worker.receive(TAG, scope.lend(&mut room)));
            Ok(room.to_vec())
        });
    }

    lent_data_cannot_be_changed_within_its_scope "compile_fail,E0502" {
        let mut data = vec![0; 8];
        worker.scope(|scope| {
            endpoint.send(TAG, scope.lend(&data)).detach()?;
            Ok(data.clear())
        });
    }

    a_scope_cannot_lend_what_ends_before_it "compile_fail,E0597" {
        worker.scope(|scope| {
            let data = vec![0; 8];
            endpoint.send(TAG, scope.lend(&data)).detach()
        });
    }

    a_loan_cannot_leave_its_scope "compile_fail,E0521" {
        let (data, mut kept) = ([0u8; 8], None);
        worker.scope(|scope| Ok(kept = Some(scope.lend(&data))));
    }

    memory_that_peers_write_yields_no_slice "compile_fail,E0277" {
        let region = worker.context().allocate(8, MapOptions::new()).unwrap();
        AsRef::<[u8]>::as_ref(&region.slice(..).unwrap());
    }

    a_blocks_region_cannot_be_reached "compile_fail,E0624" {
        BlockPool::new(&worker.context()).unwrap().allocate(8).unwrap().region().pack_key();
    }

    a_single_thread_endpoint_cannot_change_threads "compile_fail,E0277" {
        std::thread::spawn(move || drop(endpoint));
    }

    a_shared_worker_takes_no_handler_that_is_bound_to_a_thread "compile_fail,E0277" {
        let count = std::rc::Rc::new(0);
        shared.on_active(AmId(1), move |_| drop(count.clone()));
    }
}
